"""The loop IR, and the parts that the schedules of both targets build their loops from."""
