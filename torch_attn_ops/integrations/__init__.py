"""Runs other programs' attention on these ops, one module for each host. None imports its host until it is used."""
