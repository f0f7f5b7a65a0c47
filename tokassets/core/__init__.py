"""What every kind of asset is built on: settings, the store, manifests, pools and stages."""
