<?php
// SabreDAV, as a router script for the web server that is built into PHP.

use Sabre\DAV;

require 'Sabre/autoload.php';

$settings = json_decode(file_get_contents('settings.json'));
if ([$_SERVER['PHP_AUTH_USER'] ?? '', $_SERVER['PHP_AUTH_PW'] ?? ''] !== [$settings->username, $settings->password]) {
    http_response_code(401);
    exit;
}

// Debian's SabreDAV 1.8 would take a query for part of the path.
$_SERVER['REQUEST_URI'] = strtok($_SERVER['REQUEST_URI'], '?');

foreach ($settings->folders as $prefix => $folder) {
    if (str_starts_with("{$_SERVER['REQUEST_URI']}/", $prefix)) {
        $server = new DAV\Server(new DAV\FSExt\Directory($folder));
        $server->setBaseUri($prefix);
        // This plugin is what reads an If header.
        $server->addPlugin(new DAV\Locks\Plugin(new DAV\Locks\Backend\File('locks')));
        if ($prefix === '/remote.php/dav/') {
            imitate_nextcloud($server, $folder, $settings->user_id);
        }
        $server->exec();
        exit;
    }
}
http_response_code(404);

// Name the user, and assemble a chunked upload into the file that is there, as Nextcloud's documentation describes.
function imitate_nextcloud($server, $folder, $userId)
{
    $server->subscribeEvent('beforeGetProperties', function ($path, $node, &$wanted, &$found) use ($userId) {
        if (($at = array_search('{DAV:}current-user-principal', $wanted)) !== false) {
            $found[200][$wanted[$at]] = new DAV\Property\Href("principals/users/$userId/");
            unset($wanted[$at]);
        }
    });
    $server->subscribeEvent('beforeMethod', function ($method, $path) use ($server, $folder) {
        if ($method !== 'MOVE' || !preg_match('~^uploads/.*/\.file$~', $path)) {
            return true;
        }
        $move = $server->getCopyAndMoveInfo();
        $upload = $server->tree->getNodeForPath(dirname($path));
        $content = implode(array_map(fn ($chunk) => stream_get_contents($chunk->get()), $upload->getChildren()));
        if ((string) strlen($content) !== $server->httpRequest->getHeader('OC-Total-Length')) {
            throw new DAV\Exception\BadRequest('The chunks are not of the size that was given');
        }
        file_put_contents("$folder/{$move['destination']}", $content);
        $upload->delete();
        $server->httpResponse->setHeader('OC-ETag', '"' . md5($content) . '"');
        $server->httpResponse->sendStatus($move['destinationExists'] ? 204 : 201);
        return false;
    }, 200);
}
