"""Gets sdtriton running on a machine: checks the installation, and drives Docker Compose and Helm."""
