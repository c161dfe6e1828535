#!/bin/sh
# opkg's postinst and apk's post-install: enables the service and tries to start it.
[ "$IPKG_NO_SCRIPT" = 1 ] && exit 0
[ -s "$IPKG_INSTROOT/lib/functions.sh" ] || exit 0
# shellcheck source=/dev/null
. "$IPKG_INSTROOT/lib/functions.sh"
export root="$IPKG_INSTROOT" pkgname=anytls-gateway

# An upgrade leaves the old program running.
service=/etc/init.d/anytls-gateway
[ -z "$IPKG_INSTROOT" ] && [ "$PKG_UPGRADE" = 1 ] && "$service" running && "$service" restart
default_postinst "$0" "$@"
outcome=$?

# rpcd finds its plugins only as it starts.
[ -z "$IPKG_INSTROOT" ] && [ -x /etc/init.d/rpcd ] && /etc/init.d/rpcd reload
exit "$outcome"
