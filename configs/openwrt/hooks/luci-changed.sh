#!/bin/sh
# After the web page is installed, upgraded or removed: LuCI and rpcd read their files again.
[ -n "$IPKG_INSTROOT" ] && exit 0
defaults=/etc/uci-defaults/luci-app-anytls-gateway
[ -f "$defaults" ] && sh "$defaults" && rm "$defaults"
rm -f /tmp/luci-indexcache.*
/etc/init.d/rpcd reload
exit 0
