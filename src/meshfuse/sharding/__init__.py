"""From one program at global shapes to this rank's: shardings, collectives and stream loops."""
