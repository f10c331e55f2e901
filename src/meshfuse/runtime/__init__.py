"""What a host program calls as it runs."""
