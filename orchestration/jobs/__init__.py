"""What can be launched: by a sensor, a schedule, the command line, or a person in the Launchpad."""
