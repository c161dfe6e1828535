#!/bin/sh
# apk's post-upgrade. Unlike opkg, apk leaves the old program running.
if [ -z "$IPKG_INSTROOT" ] && /etc/init.d/anytls-gateway running; then
	/etc/init.d/anytls-gateway restart
fi
exit 0
