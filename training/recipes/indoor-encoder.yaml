# `encoder` for `indoor`. Set data.root to indoor photographs only, so that no driving dataset license applies.
base: encoder
schedule: {steps: 4000}
