"""What the environment says: settings, launchers and the job's files. Standard library only."""
