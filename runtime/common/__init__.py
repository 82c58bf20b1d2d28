"""What the whole runtime shares: inputs, devices, diagnostics and generated Python."""
