<?php
foreach (array_slice($argv, 1) as $at => $url) {
    // PHP's two clients, turn about.
    if ($at % 2 == 0) {
        curl_exec($curl = curl_init($url));
        echo curl_error($curl);
    } else {
        echo file_get_contents($url, context: stream_context_create(["http" => ["ignore_errors" => true]]));
    }
}
