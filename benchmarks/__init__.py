"""llamapy beside other engines. `make bench` runs this; docs/performance.md has the method."""
