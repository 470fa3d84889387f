//! Chromium, steered through ChromeDriver.

use std::path::Path;
use std::process::Command;

use base64::Engine;
use serde_json::{Value, json};

use crate::eventually;
use crate::puppet::Program;

/// As WebDriver writes the key.
pub const TAB: &str = "\u{e004}";
/// Likewise.
pub const ESCAPE: &str = "\u{e00c}";

/// Dropping it ends the browser.
pub struct Browser {
    _driver: Program,
    session: String,
    _profile: tempfile::TempDir,
}

#[track_caller]
fn post(address: &str, body: &Value) -> Value {
    let agent: ureq::Agent =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let mut response = agent.post(address).content_type("application/json").send(body.to_string()).unwrap();
    let text = response.body_mut().read_to_string().unwrap();
    assert!(response.status().is_success(), "{body}: {text}");
    serde_json::from_str::<Value>(&text).unwrap()["value"].take()
}

impl Browser {
    /// It can reach 127.0.0.1 alone.
    pub fn open(address: &str) -> Self {
        let (driver, profile) =
            (Program::start(Command::new("chromedriver").arg("--port=0")), tempfile::tempdir().unwrap());
        driver.await_output("started successfully");
        let port = driver
            .output()
            .split("successfully on port ")
            .nth(1)
            .unwrap()
            .split('.')
            .next()
            .unwrap()
            .to_owned();
        let profile_flag = format!("--user-data-dir={}", profile.path().display());
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            &profile_flag,
        ];
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let sessions = format!("http://127.0.0.1:{port}/session");
        let opened = post(
            &sessions,
            &json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}}),
        );
        let session = format!("{sessions}/{}", opened["sessionId"].as_str().unwrap());
        let browser = Self { _driver: driver, session, _profile: profile };
        browser.resize(1100, 700);
        browser.command("url", json!({"url": address}));
        browser
    }

    #[track_caller]
    fn command(&self, path: &str, body: Value) -> Value {
        post(&format!("{}/{path}", self.session), &body)
    }

    fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.command("goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    /// Sets the size of what it shows of the page, in pixels.
    pub fn resize(&self, width: u64, height: u64) {
        let size = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", size);
    }

    /// Loads the page again.
    pub fn reload(&self) {
        self.command("refresh", json!({}));
    }

    /// The value of some JavaScript, in which `$` finds the first element for a selector, and `$$` all.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        let finders =
            "const $ = (s) => document.querySelector(s), $$ = (s) => [...document.querySelectorAll(s)]";
        self.command(
            "execute/sync",
            json!({"script": format!("{finders}; return ({expression})"), "args": []}),
        )
    }

    /// Waits until `condition` holds.
    #[track_caller]
    pub fn until(&self, condition: &str) {
        eventually(condition, || self.eval(&format!("Boolean({condition})")) == true);
    }

    /// What all that `selector` finds says.
    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        let text = self.eval(&format!("$$({}).map((one) => one.innerText).join('\\n')", json!(selector)));
        text.as_str().unwrap().to_owned()
    }

    /// Waits until that has `wanted` in it, and gives it.
    #[track_caller]
    pub fn await_text(&self, selector: &str, wanted: &str) -> String {
        let mut text = String::new();
        eventually(&format!("`{selector}` says {wanted:?}"), || {
            text = self.text(selector);
            text.contains(wanted)
        });
        text
    }

    /// With the mouse.
    #[track_caller]
    pub fn click(&self, selector: &str) {
        let found = self.command("element", json!({"using": "css selector", "value": selector}));
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.command(&format!("element/{id}/click"), json!({}));
    }

    /// Presses a key, and lets it go.
    pub fn press(&self, key: &str) {
        let strokes = ["keyDown", "keyUp"].map(|stroke| json!({"type": stroke, "value": key}));
        self.command("actions", json!({"actions": [{"type": "key", "id": "keyboard", "actions": strokes}]}));
    }

    /// With `SCREENSHOTS` set to a folder, saves the whole page there as `NAME-wide.png` and `NAME-narrow.png`.
    pub fn take_screenshots(&self, name: &str) {
        let Some(folder) = std::env::var_os("SCREENSHOTS") else { return };
        for (kind, width) in [("narrow", 360), ("wide", 1100)] {
            self.resize(width, 300);
            self.await_update();
            self.resize(width, self.eval("document.documentElement.scrollHeight").as_u64().unwrap());
            let picture = self.devtools("Page.captureScreenshot", json!({}));
            let bytes = base64::engine::general_purpose::STANDARD.decode(picture["data"].as_str().unwrap());
            std::fs::write(Path::new(&folder).join(format!("{name}-{kind}.png")), bytes.unwrap()).unwrap();
        }
    }

    /// Waits until the dashboard has drawn figures that were asked for after now.
    pub fn await_update(&self) {
        for _ in 0..2 {
            let before = self.eval("$('#connection').textContent");
            self.until(&format!("$('#connection').textContent !== {before}"));
        }
    }
}
