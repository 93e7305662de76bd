"""Step 5: cuts a log into pieces that tasks read in parallel (`pieces`), and reads each one's rows (`raw_rows`)."""
