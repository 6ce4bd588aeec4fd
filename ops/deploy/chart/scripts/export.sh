# sh -c SCRIPT export FOLDER [FLAG...]: exports into FOLDER/exported. With no flags, it waits for an upload.
set -eu
folder=$1
shift
mkdir -p "$folder"
if [ $# -gt 0 ] && [ ! -d "$folder/exported" ]; then
    ops export "$@" --repository "$folder/exporting"
    mv "$folder/exporting" "$folder/exported"
fi
until [ -d "$folder/exported" ]; do sleep 1; done
