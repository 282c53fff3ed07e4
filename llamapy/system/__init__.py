"""What the rest needs from the operating system, made safe: writing and mapping files, forking, and
limits on what strangers' input may cost."""
