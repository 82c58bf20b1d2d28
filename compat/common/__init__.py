"""What several generations of nvFuser's interface share."""
