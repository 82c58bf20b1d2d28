"""From many equal calls to one."""
