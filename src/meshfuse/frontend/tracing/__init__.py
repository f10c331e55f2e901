"""From Python to ATen graphs: driving Dynamo and AOTAutograd, and choosing what the forward saves."""
