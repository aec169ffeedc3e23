// usage: node_echo.js server|cluster|client HOST PORT

const assert = require('node:assert');
const cluster = require('node:cluster');
const crypto = require('node:crypto');
const dgram = require('node:dgram');
const { once } = require('node:events');
const net = require('node:net');

const [role, host, port] = process.argv.slice(2);

async function serveStreams() {
  const server = net.createServer({ allowHalfOpen: true }, (socket) => socket.pipe(socket));
  await once(server.listen(Number(port), host), 'listening');
}

async function serveDatagrams() {
  const socket = dgram.createSocket('udp6');
  socket.on('message', (data, from) => socket.send(data, from.port, from.address));
  await once(socket.bind(Number(port), host), 'listening');
}

async function check(length) {
  const sent = crypto.randomBytes(length);
  const socket = net.connect(Number(port), host).end(sent);
  assert(Buffer.concat(await socket.toArray()).equals(sent));
}

async function main() {
  if (role === 'client') {
    return Promise.all(Array.from({ length: 20 }, (_, index) => check(1 + index * 50000)));
  } else if (cluster.isWorker) {
    return serveStreams();
  } else if (role === 'cluster') {
    await Promise.all([cluster.fork(), cluster.fork()].map((worker) => once(worker, 'listening')));
  } else {
    await Promise.all([serveStreams(), serveDatagrams()]);
  }
  console.log('ready');
}

main();
