"""The contract that real and fake ops share: what a call is, its checks and its outputs. Imports only torch."""
