"""What every pattern shares: from a seed to a legal region, and from that to a plan."""
