"""What passes may ask about a module: facts about its symbols, and the index maps of views."""
