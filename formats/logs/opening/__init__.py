"""Step 2: from a file to its bytes or lines. It is identified, unpacked, and left out if it repeats another."""
