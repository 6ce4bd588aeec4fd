"""sdtriton beside diffusers and OpenVINO, on one request at a time."""
