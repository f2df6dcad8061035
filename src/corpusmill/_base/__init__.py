"""What every stage needs: errors, files, hashes, settings and messages."""
