#!/bin/sh
# apk's post-upgrade. The old program is still running.
[ -n "$IPKG_INSTROOT" ] && exit 0
export PKG_UPGRADE=1
defaults=/etc/uci-defaults/anytls-gateway
sh "$defaults" && rm "$defaults"
if /etc/init.d/anytls-gateway running; then
	/etc/init.d/anytls-gateway restart
else
	/etc/init.d/anytls-gateway start
fi
[ -x /etc/init.d/rpcd ] && /etc/init.d/rpcd reload
exit 0
