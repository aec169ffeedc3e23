//! No value of a setting makes the runtime panic, and a refusal changes nothing.
//!
//! The `settings` target in `tests/fuzz` drives [`withstand`] too.

use sidewire_control::settings::{Setting, Settings};

/// Gives each line of `input` to each setting.
pub fn withstand(input: &[u8]) {
    let mut settings = Settings::default();
    for value in String::from_utf8_lossy(input).lines() {
        for &setting in Setting::ALL {
            let before = settings.clone();
            if let Err(error) = settings.set(setting, value) {
                assert!(error.to_string().contains(setting.variable()));
                assert_eq!(settings, before);
            }
        }
    }
}

#[test]
fn any_value_of_any_setting() {
    crate::random_inputs(20).for_each(|input| withstand(&input));
}
