"""What joins corpusmill to other systems. The core imports none of it."""
