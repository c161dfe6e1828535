#!/bin/sh
# opkg's prerm and apk's pre-deinstall: stops the service.

# opkg may have more to download before it runs any postinst, and that can need the gateway.
[ "$PKG_UPGRADE" = 1 ] && exit 0
[ -s "$IPKG_INSTROOT/lib/functions.sh" ] || exit 0
# shellcheck source=/dev/null
. "$IPKG_INSTROOT/lib/functions.sh"
export root="$IPKG_INSTROOT" pkgname=anytls-gateway
default_prerm "$0" "$@"

# Once the program is gone, nothing could lift `on-failure: block`.
if [ -z "$IPKG_INSTROOT" ]; then
	/usr/bin/anytls-gateway cleanup
	rm -rf /etc/anytls-gateway/*.last-good /usr/share/anytls-gateway
fi
exit 0
