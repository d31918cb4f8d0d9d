"""What can be done to a submission, whichever front door asks."""
