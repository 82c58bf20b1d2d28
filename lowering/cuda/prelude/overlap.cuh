// A kernel that starts early is already on the device when the one before it ends.
DEVICE void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
