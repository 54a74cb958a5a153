# Functions that the scripts in this folder share. They run from the repository's root.

# The tests start thousands of processes, and each would compile turnlog again.
unset PYTHONDONTWRITEBYTECODE

# apt_install PACKAGE...: install those of these Debian packages that are missing.
apt_install() {
    local package missing=() as_root=()
    for package in "$@"; do
        dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}
