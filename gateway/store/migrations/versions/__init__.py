"""One file for each format version. A file that has been released is never changed."""
