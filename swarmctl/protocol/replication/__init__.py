"""Getting every write to every replica: quorums, pushes, pulls, gossip and anti-entropy."""
