// Makes a Chromium that Node starts under `crawlgate run` trust the gate. NODE_OPTIONS loads this.
// The headless shell takes the CA's key on its command line alone.
const childProcess = require("node:child_process");

const FLAG = "--ignore-certificate-errors-spki-list=";

/**
 * Playwright and Puppeteer always pass these two, whatever the program is called.
 * @param {unknown} args
 * @returns {args is string[]}
 */
function isChromium(args) {
  const flags = ["--remote-debugging-", "--user-data-dir"];
  return Array.isArray(args) && flags.every((flag) => args.some((it) => `${it}`.startsWith(flag)));
}

/** @param {string[]} args */
function trusting(args) {
  // Chromium reads only the last of a repeated flag.
  const own = args.filter((it) => it.startsWith(FLAG)).pop() ?? FLAG;
  const keys = [own.slice(FLAG.length), process.env.CRAWLGATE_CA_SPKI].filter(Boolean);
  return [FLAG + keys.join(), ...args.filter((it) => !it.startsWith(FLAG))];
}

childProcess.spawn = new Proxy(childProcess.spawn, {
  apply(spawn, self, given) {
    const args = given.map((it, at) => (at === 1 && isChromium(it) ? trusting(it) : it));
    return Reflect.apply(spawn, self, args);
  },
});
require("node:module").syncBuiltinESMExports();
