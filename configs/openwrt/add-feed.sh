#!/bin/sh
# Run on an OpenWrt router: makes its package manager trust and use this feed of anytls-gateway.
set -e
url='@URL@'
opkg_key_id='@OPKG_KEY_ID@'
opkg_key='@OPKG_KEY@'
apk_key='@APK_KEY@'

fail() {
	echo "$1" >&2
	exit 1
}

# shellcheck source=/dev/null
arch=$(. /etc/openwrt_release && echo "$DISTRIB_ARCH")
architectures='@ARCHITECTURES@'
case " $architectures " in
*" $arch "*) ;;
*) fail "this feed has nothing for $arch, only for: $architectures" ;;
esac

if [ -d /etc/apk ]; then
	[ -n "$apk_key" ] || fail "this feed has no packages for apk"
	mkdir -p /etc/apk/keys /etc/apk/repositories.d
	echo "$apk_key" >/etc/apk/keys/anytls-gateway.pem
	echo "$url/apk/$arch/packages.adb" >/etc/apk/repositories.d/anytls-gateway.list
	echo "The feed is added. Now update the lists, and install luci-app-anytls-gateway."
else
	feeds=/etc/opkg/customfeeds.conf
	mkdir -p /etc/opkg/keys
	echo "$opkg_key" >"/etc/opkg/keys/$opkg_key_id"
	others=$(grep -sv '^src/gz anytls_gateway ' "$feeds" || true)
	printf '%s\n' ${others:+"$others"} "src/gz anytls_gateway $url/opkg/$arch" >"$feeds"
	echo "The feed is added. Now update the lists, and install luci-app-anytls-gateway."
fi
