"""Reads and prepares the FX graphs that AOTAutograd gives. Nothing here decides about fusion."""
