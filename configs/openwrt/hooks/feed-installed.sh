#!/bin/sh
# postinst of the package that adds the feed, for those who have a browser and no shell.
[ -n "$IPKG_INSTROOT" ] || sh /usr/share/anytls-gateway-feed/add-feed.sh
