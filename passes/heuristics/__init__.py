"""Small pure functions from a problem and a card to a schedule."""
