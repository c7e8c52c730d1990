"""What only the back end needs: notes from Dynamo's fake values, and the passes for training."""
