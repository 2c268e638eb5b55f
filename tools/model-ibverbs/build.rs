fn main() {
    // The model's thread outlives a `dlclose`, so its code must stay mapped.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
