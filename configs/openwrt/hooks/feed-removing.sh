#!/bin/sh
# prerm of the package that adds the feed: takes the feed and its key away again.
[ -n "$IPKG_INSTROOT" ] && exit 0
sed -i '/^src\/gz anytls_gateway /d' /etc/opkg/customfeeds.conf
grep -lx 'untrusted comment: anytls-gateway' /etc/opkg/keys/* | xargs rm -f
