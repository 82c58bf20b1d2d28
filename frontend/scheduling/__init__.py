"""nvFuser's scheduling calls: recorded on their tensors, and resolved into one `sched` schedule."""
