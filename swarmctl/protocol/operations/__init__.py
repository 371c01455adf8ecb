"""What clients ask of a replica: writes, quorum reads, claims and rollups."""
