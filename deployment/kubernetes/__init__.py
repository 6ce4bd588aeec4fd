"""Installs the Helm chart and uploads a repository for `ops deploy kubernetes`. Start reading at deploy.py."""
