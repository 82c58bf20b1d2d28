"""What all three dialects share: types, attributes, index expressions and the op syntax."""
