# Builds the web page in an OpenWrt tree or SDK with the luci feed, beside configs/openwrt:
#
#   ln -s /path/to/checkout/luci package/luci-app-anytls-gateway
#   make defconfig package/luci-app-anytls-gateway/compile

include $(TOPDIR)/rules.mk

LUCI_NAME:=luci-app-anytls-gateway
LUCI_TITLE:=Web page for anytls-gateway
LUCI_DEPENDS:=+luci-base +anytls-gateway

PKG_VERSION:=$(shell sed -n 's/^version = "\(.*\)"/\1/p' $(realpath $(CURDIR)/..)/Cargo.toml)
PKG_RELEASE:=1
PKG_LICENSE:=MIT OR Apache-2.0

include $(TOPDIR)/feeds/luci/luci.mk

# OpenWrt takes a Makefile for a package's only if it has these words: call BuildPackage
