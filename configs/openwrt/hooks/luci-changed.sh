#!/bin/sh
# After the web page is installed, upgraded or removed: LuCI and rpcd read their files again.
[ -n "$IPKG_INSTROOT" ] && exit 0
defaults=/etc/uci-defaults/luci-app-anytls-gateway
[ -f "$defaults" ] && sh "$defaults" && rm "$defaults"
# Every version's files have the same date, by which uhttpd would tell browsers to keep the old ones.
touch -c /www/luci-static/resources/anytls-gateway/* /www/luci-static/resources/view/anytls-gateway/*
rm -f /tmp/luci-indexcache.*
/etc/init.d/rpcd reload
exit 0
