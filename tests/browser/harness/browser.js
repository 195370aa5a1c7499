// A real browser with a profile on disk. FORESHORE_BROWSER=firefox chooses Firefox, over WebDriver BiDi.
// Playwright is held at 1.63, since 1.66 starts with a command that Firefox 153 (ESR) does not know.

import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium, firefox } from "playwright-core";

export const isFirefox = process.env.FORESHORE_BROWSER === "firefox";

/** It leads to loopback, and browsers do not count it as secure. */
export const INSECURE_HOST = "insecure.test";

const { names, driver, options } = isFirefox
  ? {
      names: ["firefox-esr", "firefox"],
      driver: firefox,
      options: {
        channel: "moz-firefox",
        firefoxUserPrefs: { "network.dns.localDomains": INSECURE_HOST },
      },
    }
  : {
      names: ["chromium", "chromium-browser", "google-chrome"],
      driver: chromium,
      options: { args: ["--disable-gpu", `--host-resolver-rules=MAP ${INSECURE_HOST} 127.0.0.1`] },
    };

/** The browser's program, if it is on the PATH. */
export const program = names
  .flatMap((name) => process.env.PATH.split(delimiter).map((folder) => join(folder, name)))
  .find(existsSync);

export class Browser {
  #folder;
  #args;
  context;

  /** With `sharesProcess`, Chromium runs all of a site's tabs in one process. */
  constructor(folder, { sharesProcess = false } = {}) {
    this.#folder = folder;
    this.#args = isFirefox ? [] : [...options.args, ...(sharesProcess ? ["--process-per-site"] : [])];
  }

  /** Starts it, with all that it stored before. */
  async start() {
    if (!program) throw new Error(`${names[0]} is not on the PATH`);
    // Playwright does not give the process of a browser with a profile.
    const executablePath = join(this.#folder, "browser");
    const script = `#!/bin/sh\necho $$ >"$0.pid"\nexec '${program}' "$@"\n`;
    const profile = join(this.#folder, "profile");
    mkdirSync(profile, { recursive: true });
    writeFileSync(executablePath, script, { mode: 0o755 });
    this.context = await driver.launchPersistentContext(profile, { ...options, args: this.#args, executablePath });
    return this;
  }

  /** Kills all of its processes, so that no page or worker gets to clean up. */
  async kill() {
    const closed = new Promise((resolve) => this.context.once("close", resolve));
    process.kill(-Number(readFileSync(join(this.#folder, "browser.pid"), "utf8")), "SIGKILL");
    await closed;
  }

  /** A context that keeps nothing on disk, as a private window does. */
  privateWindow() {
    return this.context.browser().newContext();
  }

  stop() {
    return this.context.close();
  }
}

/** Firefox reports a failed WebSocket, a blocked style or a refused cookie as though the page had thrown. */
export function isBrowserNotice(error) {
  const notice = /connection to (the server at )?ws:|blocked a style|Cookie .* rejected/;
  return isFirefox && notice.test(`${error.name}:${error.message}`);
}

/** Sends Chromium a command of its DevTools protocol about a page. */
export async function devtools(page, command, parameters) {
  const session = await page.context().newCDPSession(page);
  return session.send(command, parameters);
}

export async function crash(page) {
  const crashed = page.waitForEvent("crash");
  devtools(page, "Page.crash").catch(() => {});
  await crashed;
}

/** Freezes a page as Chromium freezes a tab in the background. Returns what resumes it. */
export async function freeze(page) {
  // Playwright keeps every page visible, and a visible page does not freeze. It has no option for that.
  const session = page._connection.toImpl(page).delegate._mainFrameSession._client;
  await session.send("Emulation.setFocusEmulationEnabled", { enabled: false });
  await session.send("Page.setWebLifecycleState", { state: "frozen" });
  return async () => {
    await session.send("Page.setWebLifecycleState", { state: "active" });
    await session.send("Emulation.setFocusEmulationEnabled", { enabled: true });
  };
}
