"""What we assume of each private interface. After an upgrade, a failure here names the one that changed."""
