# sh -c SCRIPT check-volume VOLUME: fails with a status of its own if the volume is not this user's to write.
if ! [ -w "$1" ]; then
    echo "Error: User $(id -u) can't write to the models' volume, since its driver doesn't apply fsGroup." >&2
    echo "Set models.takeOwnership=true, or on the storage's server give its folder to user 1000." >&2
    exit 77
fi
