"""From values to buffers: which results take over memory that holds an older value."""
