"""Step 1 for the input topic: read a batch, assign its SIDs, and submit the transaction."""
